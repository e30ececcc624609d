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
		"-1": Unlimited, "-1.0": Unlimited, "Unlimited": Unlimited,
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

func TestBytesAreReadAndShownWithTheirMultiple(t *testing.T) {
	for text, want := range map[string]string{
		"200MB": "200 MB", "1.5GiB": "1.5 GiB", "200 mb": "200 MB", "1kb": "1 kB", "0.1KiB": "102 bytes", "1B": "1 byte", "1234567": "1.23 MB", "1TB": "1 TB",
	} {
		if got, err := ParseAmountIn(text, UnitBytes); err != nil || got.In(UnitBytes) != want {
			t.Errorf("%q is %s, %v; want %s", text, got.In(UnitBytes), err, want)
		}
	}
	if _, err := ParseAmountIn("2MB", "tokens"); err == nil {
		t.Error("2MB was taken for tokens")
	}
}

func TestAnAmountIsShownWithItsUnit(t *testing.T) {
	for want, got := range map[string]string{
		"1 request": new(Limit).Format(One), "3,866 requests": new(Limit).Format(3866 * One), "2": (&Limit{Priced: true}).Format(2 * One),
		"2.50 USD": (5 * One / 2).In("USD"), "1,000,000.000001 BZZ": (1e6*One + 1).In("BZZ"), "1 query": One.In("queries"), "1 ms": One.In("ms"),
		"unlimited": Unlimited.In("tokens"),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestASumRoundsUpOnceAndDoesNotAllocate(t *testing.T) {
	for want, products := range map[Amount][][]string{
		1: {{"0.0000004"}, {"0.0000002", "3"}}, 3_585 * One: {{"1234", "2.5"}, {"50", "10"}}, TooMuch: {{"1000000000000"}, {"0.0000001"}},
	} {
		var got Amount
		allocations := testing.AllocsPerRun(10, func() {
			var sum Sum
			for _, factors := range products {
				for _, factor := range factors {
					_ = sum.Times(factor)
				}
				sum.Plus()
			}
			got = sum.Total()
		})
		if got != want || allocations > 0 && want != TooMuch {
			t.Errorf("%v is %d after %v allocations, want %d", products, got, allocations, want)
		}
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
