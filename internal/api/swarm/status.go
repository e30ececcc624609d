package swarm

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// statusAdditions is what the gateway has to say in the pool's status.
type statusAdditions struct {
	// budget is JSON for the member "budget", or empty for none.
	budget []byte
	errors []string
	// blankIDs hides the ids of the stamps in stock, in whichever member they are.
	blankIDs bool
}

// merge returns the pool's status with the additions. Its errors quote the URLs of
// failed calls, so they lose their batch ids. All else stays as it was.
func (add statusAdditions) merge(status []byte) ([]byte, error) {
	var out bytes.Buffer
	w := statusWriter{Encoder: jsontext.NewEncoder(&out, jsontext.PreserveRawStrings(true))}
	w.token(jsontext.BeginObject)
	var errorList strictjson.Value
	if err := strictjson.ParseObject(status, func(name []byte, value strictjson.Value) {
		switch name := string(name); {
		case name == "errors" && (value.Null() || value[0] == '['):
			errorList = value
		case name == "errors":
			errorList = append(append([]byte("["), value...), ']')
		case name == "available_stamps" && add.blankIDs:
			w.token(jsontext.String(name))
			w.blanked(value)
		case name != "budget" || add.budget == nil:
			if add.blankIDs {
				value = withoutIDs(value)
			}
			w.token(jsontext.String(name))
			w.value(value)
		}
	}); err != nil {
		return nil, err
	}
	if errorList != nil || len(add.errors) > 0 {
		w.token(jsontext.String("errors"), jsontext.BeginArray)
		errorList.Each(func(_ []byte, value strictjson.Value) { w.value(withoutIDs(value)) })
		for _, sentence := range add.errors {
			w.token(jsontext.String(sentence))
		}
		w.token(jsontext.EndArray)
	}
	if add.budget != nil {
		w.token(jsontext.String("budget"))
		w.value(add.budget)
	}
	w.token(jsontext.EndObject)
	return out.Bytes(), w.err
}

// statusWriter keeps the first error, so that writing reads straight through.
type statusWriter struct {
	*jsontext.Encoder
	err error
}

func (w *statusWriter) token(tokens ...jsontext.Token) {
	for _, t := range tokens {
		if w.err == nil {
			w.err = w.WriteToken(t)
		}
	}
}

func (w *statusWriter) value(v []byte) {
	if w.err == nil {
		w.err = w.WriteValue(v)
	}
}

// blanked writes v with every string in it emptied, so that counts still show.
func (w *statusWriter) blanked(v strictjson.Value) {
	switch v[0] {
	case '"':
		w.token(jsontext.String(""))
	case '[':
		w.token(jsontext.BeginArray)
		v.Each(func(_ []byte, element strictjson.Value) { w.blanked(element) })
		w.token(jsontext.EndArray)
	case '{':
		w.token(jsontext.BeginObject)
		v.Each(func(name []byte, member strictjson.Value) {
			w.token(jsontext.String(string(name)))
			w.blanked(member)
		})
		w.token(jsontext.EndObject)
	default:
		w.value(v)
	}
}
