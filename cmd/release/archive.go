package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"
)

// Files carry a fixed time and no owner, so that the same sources give the same bytes.
var fixedTime = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// archive returns a .tar.gz of one directory with the binary and the documents.
func archive(dir, binary string) ([]byte, error) {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	files := tar.NewWriter(compressor)
	add := func(source, name string, mode int64) error {
		content, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		header := &tar.Header{Name: path.Join(dir, name), Mode: mode, Size: int64(len(content)), ModTime: fixedTime}
		if err := files.WriteHeader(header); err != nil {
			return err
		}
		_, err = files.Write(content)
		return err
	}
	err := add(binary, "caddy", 0o755)
	for _, document := range documents {
		err = errors.Join(err, filepath.WalkDir(document, func(source string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			return add(source, filepath.ToSlash(source), 0o644)
		}))
	}
	err = errors.Join(err, files.Close(), compressor.Close())
	return packed.Bytes(), err
}
