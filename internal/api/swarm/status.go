package swarm

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/caddy-budget/caddy-budget/internal/strictjson"
)

// StatusAdditions is what the gateway has to say in the pool's status.
type StatusAdditions struct {
	// Budget is JSON for the member "budget", or empty for none.
	Budget []byte
	Errors []string
	// BlankIDs hides the ids of the stamps in stock, since an id is all one needs to use one.
	BlankIDs bool
}

// Merge returns the pool's status with the additions, and all else as it was.
func (add StatusAdditions) Merge(status []byte) ([]byte, error) {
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
		case name == "available_stamps" && add.BlankIDs:
			w.token(jsontext.String(name))
			w.blanked(value)
		case name != "budget" || add.Budget == nil:
			w.token(jsontext.String(name))
			w.value(value)
		}
	}); err != nil {
		return nil, err
	}
	if errorList != nil || len(add.Errors) > 0 {
		w.token(jsontext.String("errors"), jsontext.BeginArray)
		errorList.Each(func(_ []byte, value strictjson.Value) { w.value(value) })
		for _, sentence := range add.Errors {
			w.token(jsontext.String(sentence))
		}
		w.token(jsontext.EndArray)
	}
	if add.Budget != nil {
		w.token(jsontext.String("budget"))
		w.value(add.Budget)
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
