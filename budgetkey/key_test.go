package budgetkey

import (
	"bytes"
	"crypto/ed25519"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

func signingKey(version uint8) ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed(bytes.Repeat([]byte{version}, ed25519.SeedSize))
}

func trusted(versions ...uint8) (keys []PublicKey) {
	for _, version := range versions {
		keys = append(keys, PublicKeyOf(version, signingKey(version)))
	}
	return keys
}

var sample = Key{
	Combos: 100, DeviceHash: "d1", ExpiresAt: Timestamp(time.Date(2027, 1, 3, 12, 0, 30, 0, time.UTC)),
	KeyVersion: 1, Nonce: "n1", Tier: "community", TTL: 30,
}

func sign(t testing.TB, key Key) string {
	signed, err := key.Sign(signingKey(key.KeyVersion))
	if err != nil {
		t.Error(err)
	}
	return string(signed)
}

func TestExpiryIsWrittenInUTCWithMilliseconds(t *testing.T) {
	key := sample
	key.ExpiresAt = Timestamp(time.Date(2027, 1, 3, 13, 0, 30, 100_999_000, time.FixedZone("", 3600)))
	if signed := sign(t, key); !strings.Contains(signed, `"expires_at":"2027-01-03T12:00:30.100Z"`) {
		t.Error(signed)
	}
}

func TestAnyEditOfAKeyIsRejected(t *testing.T) {
	signed := sign(t, sample)
	for _, edit := range [][2]string{
		{`"combos":100`, `"combos":-1`}, {`"d1"`, `"d2"`}, {"2027", "2028"}, {`"key_version":1`, `"key_version":2`},
		{`"n1"`, `"n2"`}, {"community", "pro"}, {`"ttl":30`, `"ttl":300`}, {`,"ttl":30`, ``},
		{`{`, `{"extra":1,`}, {`{`, `{"combos":-1,`}, {`}`, `,"combos":-1}`}, {`}`, `,"Combos":-1}`},
		{`"sig":"`, `"sig":"AA`}, {`"sig"`, `"Sig"`}, {`"}`, `=="}`}, {signed, "null"}, {signed, "<html>"},
	} {
		edited := strings.Replace(signed, edit[0], edit[1], 1)
		if _, err := Verify([]byte(edited), trusted(1, 2)); !errors.Is(err, ErrInvalidKey) {
			t.Errorf("%s: %v", edited, err)
		}
	}
}

func TestAKeySurvivesReformatting(t *testing.T) {
	signed := jsontext.Value(strings.Replace(sign(t, sample), `"d1"`, `"\u0064\u0031"`, 1))
	if err := signed.Indent(); err != nil {
		t.Fatal(err)
	}
	if key, err := Verify(signed, trusted(2, 1)); err != nil || key != sample {
		t.Errorf("got %+v, %v", key, err)
	}
}

func TestASignedMemberOfALaterVersionIsAccepted(t *testing.T) {
	members, _, _ := strings.Cut(sign(t, sample), `,"sig"`)
	members += `,"zone":"eu"`
	sig := encoding.EncodeToString(ed25519.Sign(signingKey(1), []byte(members+"}")))
	if key, err := Verify([]byte(members+`,"sig":"`+sig+`"}`), trusted(1)); err != nil || key != sample {
		t.Errorf("got %+v, %v", key, err)
	}
}

func TestThePackageImportsNoCaddy(t *testing.T) {
	deps, err := exec.Command("go", "list", "-deps").Output()
	if err != nil || !bytes.Contains(deps, []byte("crypto/ed25519")) || bytes.Contains(deps, []byte("caddyserver")) {
		t.Errorf("%v\n%s", err, deps)
	}
}

// Verify canonicalises what it reads, so this holds Sign to RFC 8785 for every text.
func FuzzWhatIsSignedVerifies(f *testing.F) {
	f.Add("d1", "n1", int32(100))
	f.Add(`<"\&>`, "\u2028\x7f\x00\té😀", int32(Unlimited))
	f.Fuzz(func(t *testing.T, device, nonce string, combos int32) {
		key := sample
		key.DeviceHash, key.Nonce, key.Combos = strings.ToValidUTF8(device, ""), strings.ToValidUTF8(nonce, ""), int64(combos)
		if got, err := Verify([]byte(sign(t, key)), trusted(1)); err != nil || got != key {
			t.Errorf("got %+v, %v", got, err)
		}
	})
}

func FuzzOnlyTheSignedKeyVerifies(f *testing.F) {
	f.Add([]byte(sign(f, sample)))
	f.Add([]byte(`{"sig":null,"key_version":1,"combos":1e400}`))
	keys := trusted(1)
	f.Fuzz(func(t *testing.T, answer []byte) {
		if key, err := Verify(answer, keys); err == nil && key != sample || err != nil && !errors.Is(err, ErrInvalidKey) {
			t.Errorf("got %+v, %v", key, err)
		}
	})
}
