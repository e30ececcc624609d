package budget

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestPageIsTheStartOfTheSortedCountersEvenIfSomeAreOfferedTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		q := CounterQuery{
			Limit: &Limit{Amount: Unlimited, Window: RollingWindow(time.Hour)},
			Count: rapid.IntRange(1, 20).Draw(t, "count"), MostUsed: rapid.Bool().Draw(t, "most used"),
		}
		page, used := NewPage(q), map[string]Amount{}
		for _, n := range rapid.SliceOf(rapid.IntRange(0, 30)).Draw(t, "keys") {
			key := strconv.Itoa(n)
			used[key] = Amount(1 + n%4)
			page.Add(&StoredCounter{Key: key, Slots: []Slot{{Expires: 1, Fades: 1, Used: used[key]}}}, Instant{})
		}
		want := slices.Sorted(maps.Keys(used))
		if q.MostUsed {
			slices.SortStableFunc(want, func(a, b string) int { return cmp.Compare(used[b], used[a]) })
		}
		want = want[:min(len(want), q.Count)]
		if got := page.Counters(); !slices.EqualFunc(got, want, func(c Counter, key string) bool { return c.Key == key }) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestOrderByKeySortsLongListsAndLongKeys(t *testing.T) {
	hasher := NewHasher(nil)
	var keys []string
	for n := range 3000 {
		number := strconv.Itoa(n)
		keys = append(keys, number, hasher.Hash(number), "https://a-long-name.example/"+number, "\xff"+number)
	}
	var got []string
	for _, i := range OrderByKey(len(keys), func(i int) string { return keys[i] }) {
		got = append(got, keys[i])
	}
	if slices.Sort(keys); !slices.Equal(got, keys) {
		t.Fatal("the keys are out of order")
	}
}
