package budget

import (
	"math/big"
	"strings"
	"testing"
)

func TestAmountsAreReadExactly(t *testing.T) {
	for text, want := range map[string]Amount{
		"0": 0, "20": 20 * One, " 20.0 ": 20 * One, "+020": 20 * One, ".5": One / 2, "0.000001": 1, "0.10000000": One / 10,
		"1_000": 1000 * One, "1e6": 1e6 * One, "1000000000000": MaxAmount, "999999999999.999999": MaxAmount - 1,
		"-1": Unlimited, "Unlimited": Unlimited,
	} {
		if got, err := ParseAmount(text); err != nil || got != want {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
	for text, cause := range map[string]string{
		"": "empty", "-2": "negative", "1,000": "not a number", "0,5": "not a number", "NaN": "not a number", "inf": "not a number", "0x10": "not a number",
		"0.0000001": "six decimal places", "1000000000000.000001": "above the largest", "1e99999": "out of range",
	} {
		if _, err := ParseAmount(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q gave %v, want %q", text, err, cause)
		}
	}
}

func TestAProductRoundsUpOnceAndNeverWraps(t *testing.T) {
	for factors, want := range map[string]Amount{
		"0.1 3": 300_000, "0.0000001 0.0000001": 1, "0.0000001 10000000": One, "0 1e900": 0, "1000 0.0000025": 2500,
		"9223372036854775807 2": TooMuch, "18446744073709551617": TooMuch, "1e900 1e-900": One,
	} {
		if got, _, err := Product(strings.Fields(factors)...); err != nil || got != want {
			t.Errorf("%s is %d, %v; want %d", factors, got, err, want)
		}
	}
	if _, culprit, err := Product("2", "-1", "-1"); err == nil || culprit != 1 {
		t.Errorf("two negative factors gave %d, %v", culprit, err)
	}
	if got := (Saturated - 1).Plus(MaxAmount); got != Saturated || MaxAmount.Times(1<<62) != TooMuch {
		t.Error("a sum or a multiple wrapped")
	}
}

func FuzzProductAgreesWithFractions(f *testing.F) {
	f.Add("0.1", "3")
	f.Add("1e12", "1.0000001")
	f.Add("123456789012345678", "1e-9")
	f.Fuzz(func(t *testing.T, a, b string) {
		got, _, err := Product(a, b)
		if err != nil {
			return
		}
		want := big.NewRat(int64(One), 1)
		for _, text := range []string{a, b} {
			factor, ok := new(big.Rat).SetString(strings.TrimSpace(text))
			if !ok || factor.Sign() < 0 {
				t.Fatalf("%q was taken for a cost", text)
			}
			want.Mul(want, factor)
		}
		below, at := big.NewRat(int64(got-1), 1), big.NewRat(int64(got), 1)
		if want.Cmp(below) <= 0 || got != TooMuch && want.Cmp(at) > 0 {
			t.Fatalf("%q times %q is %d millionths, want %s rounded up", a, b, got, want)
		}
		if again, err := ParseAmount(got.String()); got != TooMuch && (err != nil || again != got) {
			t.Fatalf("%d was shown as %q", got, got)
		}
	})
}
