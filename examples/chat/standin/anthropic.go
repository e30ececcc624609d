package standin

func message(c *call) (Picodollars, func()) {
	if !c.mentions(`"cache_control"`) {
		c.Cached, c.Written = 0, 0
	}
	c.use(804, "max_tokens")
	writeRate, lifetimes := Picodollars(3_750_000), object{"ephemeral_5m_input_tokens": c.written, "ephemeral_1h_input_tokens": 0}
	if c.mentions(`"ttl":"1h"`) {
		writeRate, lifetimes = 6_000_000, object{"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": c.written}
	}
	price, region := c.price(3_000_000, 300_000, writeRate, 15_000_000), "global"
	if asked := c.request["inference_geo"]; asked == "us" || asked == nil && c.Premium {
		price, region = price*11/10, "us"
	}
	usage := object{
		"input_tokens": c.input - c.cached - c.written, "cache_read_input_tokens": c.cached, "cache_creation_input_tokens": c.written,
		"cache_creation": lifetimes, "output_tokens": 1, "service_tier": "standard", "inference_geo": region,
	}
	output := object{"output_tokens": c.output, "output_tokens_details": object{"thinking_tokens": c.reasoning}}
	head := object{"id": "msg_1", "type": "message", "role": "assistant", "model": c.request["model"], "content": []object{}, "usage": usage}
	return price, func() {
		if !c.streams() {
			c.send(with(head, object{"content": []object{{"type": "text", "text": Answer}}, "stop_reason": "end_turn", "usage": with(usage, output)}))
			return
		}
		c.typed("message_start", object{"message": head})
		c.typed("content_block_start", object{"index": 0, "content_block": object{"type": "text", "text": ""}})
		c.typed("ping", object{})
		c.speak(func(word string) {
			c.typed("content_block_delta", object{"index": 0, "delta": object{"type": "text_delta", "text": word}})
		})
		c.typed("content_block_stop", object{"index": 0})
		c.typed("message_delta", object{"delta": object{"stop_reason": "end_turn"}, "usage": output})
		c.typed("message_stop", object{})
	}
}
