package harness

import (
	"os"
	"path/filepath"
	"strings"
)

// ReadFile returns a file of the checkout, by its path from Root.
func ReadFile(t T, path string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(Root(t), path))
	if err != nil {
		t.Fatalf("%v", err)
	}
	return string(content)
}

// Block is a fenced block of a Markdown file.
type Block struct {
	// Heading is the nearest heading above, without its hashes.
	Heading string
	// Line is the number of the opening fence's line.
	Line int
	Text string
}

// Blocks returns the blocks of one language in a Markdown file of the checkout.
func Blocks(t T, path, language string) []Block {
	t.Helper()
	var (
		blocks        []Block
		block         Block
		fence, indent string
	)
	for i, line := range strings.Split(ReadFile(t, path), "\n") {
		trimmed := strings.TrimSpace(line)
		switch {
		case fence == "" && strings.HasPrefix(trimmed, "```"):
			fence, indent = trimmed, line[:strings.IndexByte(line, '`')]
			block.Line, block.Text = i+1, ""
		case fence == "" && strings.HasPrefix(line, "#"):
			block.Heading = strings.TrimLeft(trimmed, "# ")
		case fence != "" && trimmed == "```":
			if fence == "```"+language {
				blocks = append(blocks, block)
			}
			fence = ""
		case fence != "":
			block.Text += strings.TrimPrefix(line, indent) + "\n"
		}
	}
	return blocks
}

// BlockUnder returns the text of the first block of a language under a heading.
func BlockUnder(t T, path, language, heading string) string {
	t.Helper()
	for _, block := range Blocks(t, path, language) {
		if block.Heading == heading {
			return block.Text
		}
	}
	t.Fatalf("%s has no %s block under %q", path, language, heading)
	return ""
}
