package standin

import "maps"

func with(base, more object) object {
	merged := maps.Clone(base)
	maps.Copy(merged, more)
	return merged
}

func (c *call) priceOpenAI(caps ...string) (price Picodollars, tier string) {
	c.use(120, caps...)
	switch asked := c.request["service_tier"]; {
	case asked == "priority", asked == "fast", c.Premium && (asked == nil || asked == "auto"):
		return c.price(4_250_000, 2_125_000, 5_312_500, 17_000_000), "priority"
	case asked == "flex":
		return c.price(1_250_000, 625_000, 1_562_500, 5_000_000), "flex"
	}
	return c.price(2_500_000, 1_250_000, 3_125_000, 10_000_000), "default"
}

func (c *call) usageOpenAI(in, out string) object {
	return object{
		in + "_tokens": c.input, in + "_tokens_details": object{"cached_tokens": c.cached, "cache_write_tokens": c.written},
		out + "_tokens": c.output, out + "_tokens_details": object{"reasoning_tokens": c.reasoning},
		"total_tokens": c.input + c.output,
	}
}

func chat(c *call) (Picodollars, func()) {
	price, tier := c.priceOpenAI("max_completion_tokens", "max_tokens")
	head := object{"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": c.request["model"], "service_tier": tier}
	usage := c.usageOpenAI("prompt", "completion")
	return price, func() {
		if !c.streams() {
			c.send(with(head, object{"usage": usage, "choices": []object{
				{"index": 0, "finish_reason": "stop", "message": object{"role": "assistant", "content": Answer}},
			}}))
			return
		}
		head["object"] = "chat.completion.chunk"
		options, _ := c.request["stream_options"].(object)
		if options["include_usage"] == true {
			head["usage"] = nil
		}
		chunk := func(delta object, finish any) {
			c.event("", with(head, object{"choices": []object{{"index": 0, "delta": delta, "finish_reason": finish}}}))
		}
		c.speak(func(word string) { chunk(object{"content": word}, nil) })
		chunk(object{}, "stop")
		if options["include_usage"] == true {
			c.event("", with(head, object{"choices": []object{}, "usage": usage}))
		}
		c.event("", "[DONE]")
	}
}

func response(c *call) (Picodollars, func()) {
	price, tier := c.priceOpenAI("max_output_tokens")
	started := object{
		"id": "resp_1", "object": "response", "model": c.request["model"], "service_tier": "auto",
		"status": "in_progress", "error": nil, "output": []object{}, "usage": nil,
	}
	completed := with(started, object{"status": "completed", "service_tier": tier, "usage": c.usageOpenAI("input", "output"), "output": []object{
		{"id": "msg_1", "type": "message", "role": "assistant", "content": []object{{"type": "output_text", "text": Answer}}},
	}})
	return price, func() {
		if !c.streams() {
			c.send(completed)
			return
		}
		c.typed("response.created", object{"response": started})
		c.speak(func(word string) { c.typed("response.output_text.delta", object{"item_id": "msg_1", "delta": word}) })
		c.typed("response.completed", object{"response": completed})
	}
}

// typed sends an event whose name is also its data's type.
func (c *call) typed(name string, data object) { c.event(name, with(data, object{"type": name})) }

func embedding(c *call) (Picodollars, func()) {
	c.input = c.count(c.request)
	return Picodollars(c.input) * 20_000, func() {
		c.send(object{
			"object": "list", "model": c.request["model"], "data": []object{{"object": "embedding", "index": 0, "embedding": []float64{0.6, 0.8}}},
			"usage": object{"prompt_tokens": c.input, "total_tokens": c.input},
		})
	}
}
