package caddymodule

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddy-budget/caddy-budget/internal/api"
	"github.com/caddy-budget/caddy-budget/internal/api/anthropic"
	"github.com/caddy-budget/caddy-budget/internal/api/openai"
	"github.com/caddy-budget/caddy-budget/internal/api/swarm"
	"github.com/caddy-budget/caddy-budget/internal/policy"
)

// kinds holds the values of the api setting.
var kinds = slices.Concat(swarm.Kinds, []api.Kind{openai.Kind, anthropic.Kind})

// apiLine is a line of a budget's block that belongs to an API. It can be read
// only once the api line has been, which may come later.
type apiLine struct {
	keyword, at string
	args        []string
}

// addAPIKeywords adds the keywords of all APIs to settings. Their lines are put in the list that it returns.
func addAPIKeywords(settings map[string]setting, d *caddyfile.Dispenser) *[]apiLine {
	lines := new([]apiLine)
	for _, kind := range kinds {
		if kind.Options == nil {
			continue
		}
		for keyword, s := range kind.Options().Keywords() {
			s.Parse = func(args []string) error {
				*lines = append(*lines, apiLine{keyword: keyword, at: place(d), args: args})
				return nil
			}
			settings[keyword] = s
		}
	}
	return lines
}

// apiOptions returns, as JSON, the options that the lines give the named API.
func apiOptions(name string, lines []apiLine) (json.RawMessage, error) {
	if len(lines) == 0 {
		return nil, nil
	}
	var options api.Options
	var keywords map[string]setting
	if kind, err := policy.FindKind(kinds, name); err == nil && kind.Options != nil {
		options = kind.Options()
		keywords = options.Keywords()
	}
	for _, line := range lines {
		s, known := keywords[line.keyword]
		if !known {
			return nil, policy.ErrorAt(line.at, fmt.Errorf("%s needs one of these apis: %s", line.keyword, apisWith(line.keyword)))
		}
		if err := s.Parse(line.args); err != nil {
			return nil, policy.ErrorAt(line.at, err)
		}
	}
	return json.Marshal(options)
}

func apisWith(keyword string) string {
	var names []string
	for _, kind := range kinds {
		if kind.Options != nil && kind.Options().Keywords()[keyword].Parse != nil {
			names = append(names, kind.Name)
		}
	}
	return strings.Join(names, ", ")
}
