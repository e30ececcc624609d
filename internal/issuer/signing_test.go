package issuer

import (
	"crypto/ecdh"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestASigningKeyIsPrivateAndNeverReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "1.pem")
	created, err := CreateSigningKey(path)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file is %v, %v", info.Mode(), err)
	}
	if _, err := CreateSigningKey(path); err == nil || !strings.Contains(err.Error(), "exists already") {
		t.Errorf("creating it again: %v", err)
	}
	if read, err := ReadSigningKey(path); err != nil || !read.Equal(created) {
		t.Errorf("another key was read back: %v", err)
	}
}

func TestSigningKeyFilesAreReadAsSavedOrRefusedByCause(t *testing.T) {
	path := filepath.Join(t.TempDir(), "1.pem")
	created, _ := CreateSigningKey(path)
	data, _ := os.ReadFile(path)
	good := string(data)
	secret := strings.Split(good, "\n")[1]
	other, _ := ecdh.X25519().GenerateKey(rand.Reader)
	der, _ := x509.MarshalPKCS8PrivateKey(other)

	for name, c := range map[string]struct{ content, cause string }{
		"Windows":     {"\uFEFF" + strings.ReplaceAll(good, "\n", "\r\n"), ""},
		"commented":   {"# made in January\n" + strings.TrimSpace(good), ""},
		"empty":       {"", "not a PEM file"},
		"bare base64": {secret, "not a PEM file"},
		"cut short":   {strings.Replace(good, secret, secret[:40], 1), "damaged"},
		"encrypted":   {strings.ReplaceAll(good, "PRIVATE", "ENCRYPTED PRIVATE"), "unencrypted"},
		"public":      {strings.ReplaceAll(good, "PRIVATE", "PUBLIC"), "PUBLIC KEY"},
		"X25519":      {string(pem.EncodeToMemory(&pem.Block{Type: pemType, Bytes: der})), "not Ed25519"},
	} {
		if err := os.WriteFile(path, []byte(c.content), 0o600); err != nil {
			t.Fatal(err)
		}
		read, err := ReadSigningKey(path)
		switch {
		case c.cause == "" && !created.Equal(read):
			t.Errorf("%s: %v", name, err)
		case c.cause != "" && (err == nil || !strings.Contains(err.Error(), c.cause) || strings.Contains(err.Error(), secret[24:40])):
			t.Errorf("%s: want an error with %q and no key, got %v", name, c.cause, err)
		}
	}
}
