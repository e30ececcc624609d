package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/caddy-budget/caddy-budget/e2e/harness"
)

// limitFiles makes every write of the process past size bytes of a file fail.
// That needs no privilege, unlike mounting a small disk.
func limitFiles(t *testing.T, c *harness.Caddy, size uint64) {
	t.Helper()
	if err := unix.Prlimit(c.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil); err != nil {
		t.Fatal(err)
	}
}

func TestAFullDiskClosesSpendingUntilThereIsSpace(t *testing.T) {
	t.Parallel()
	for name, then := range map[string]func(*testing.T, *harness.Caddy){
		"space returns":   func(t *testing.T, c *harness.Caddy) { limitFiles(t, c, unix.RLIM_INFINITY) },
		"a crash follows": func(_ *testing.T, c *harness.Caddy) { c.Crash() },
		"a stop follows":  func(_ *testing.T, c *harness.Caddy) { c.Restart() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, pool := servePool(t, "allowance unlisted 10")
			for range 4 {
				c.Acquire("", "small").Want(t, 200)
			}
			limitFiles(t, c, 0)
			for range 12 {
				wantClosed(t, c)
			}
			wantDelivered(t, pool, 4)
			c.WaitLog(`"error"`, c.LedgerPath())
			then(t, c)
			harness.Eventually(t, "spending works again", func() bool { return c.Acquire("", "small").Status == 200 })
			c.Crash()
			wantRoom(t, 5, acquiring(c, "", "small"))
		})
	}
}

func TestALedgerThatCannotGrowLosesNoCharge(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "limit each 1 per day {\nby {header.Key}\n}")
	c.Acquire("", "small", "Key: 0").Want(t, 200)
	limitFiles(t, c, uint64(len(mustRead(t, c.LedgerPath()))))
	harness.Parallel(16, func(worker int) (r harness.Response) {
		for i := 0; i < 20_000 && r.Status != 503; i++ {
			r = c.Acquire("", "small", fmt.Sprintf("Key: %d-%d", worker, i))
		}
		if r.Status != 503 {
			t.Errorf("the disk never filled: %v", r)
		}
		return r
	})
	c.Crash()
	spends := pool.Spends()
	repeat(t, len(spends), 429, func(i int) harness.Response { return c.Acquire("", "small", "Key: "+spends[i-1].Header.Get("Key")) })
	c.Acquire("", "small", "Key: new").Want(t, 200)
}

// startUpload sends the head of an acquire request with the header that frames its body.
func startUpload(t *testing.T, c *harness.Caddy, framing string) net.Conn {
	t.Helper()
	conn := dialSite(t, c)
	fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: gateway\r\nContent-Type: application/json\r\n%s\r\n\r\n", harness.AcquirePath, framing)
	return conn
}

func wantUnreadable(t *testing.T, conn net.Conn, status int) {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	harness.Response{Status: response.StatusCode, Body: string(body)}.Want(t, status, "code", "REQUEST_UNREADABLE")
}

// memoryCap is how many MiB the abusive bodies below may add. The race detector
// takes several times what the program does.
func memoryCap() int {
	if harness.Race() {
		return 250
	}
	return 100
}

func TestStalledBodiesHoldNeitherRoomNorMemory(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "allowance unlisted 1")
	before := peakMemory(t, c)
	var stalled []net.Conn
	for range 300 {
		conn := startUpload(t, c, "Content-Length: 1048576")
		fmt.Fprint(conn, `{"size":`)
		stalled = append(stalled, conn)
	}
	// A body that keeps dripping must not be able to stay for ever either.
	dripping := startUpload(t, c, "Content-Length: 1048576")
	go func() {
		for err := error(nil); err == nil; time.Sleep(time.Second) {
			_, err = fmt.Fprint(dripping, " ")
		}
	}()
	c.Acquire("", "small").Want(t, 200)
	if heap := int(c.Metrics().Sum("go_memstats_heap_alloc_bytes")) >> 20; heap > 100 {
		t.Errorf("bodies that were only announced take %d MiB of heap", heap)
	}
	for _, conn := range append(stalled, dripping) {
		wantUnreadable(t, conn, 408)
	}
	wantDelivered(t, pool, 1)
	if grown := peakMemory(t, c) - before; grown > memoryCap() {
		t.Errorf("memory grew by %d MiB", grown)
	}
}

func TestOversizedBodiesAreRefusedInBoundedMemory(t *testing.T) {
	t.Parallel()
	c, pool := servePool(t, "")
	before := peakMemory(t, c)
	wantUnreadable(t, startUpload(t, c, "Content-Length: 10000000000"), 413) // before any of it is sent
	for range 30 {
		c.Post(harness.AcquirePath, strings.Repeat(" ", 8<<20)).Want(t, 413) // while it is still being sent
	}
	for range 10 {
		var uploads []net.Conn
		for range 8 {
			conn := startUpload(t, c, "Transfer-Encoding: chunked")
			go func() {
				_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("40000000\r\n"), io.LimitReader(endless(' '), 1<<30)))
			}()
			uploads = append(uploads, conn)
		}
		for _, conn := range uploads {
			wantUnreadable(t, conn, 413)
			conn.Close()
		}
	}
	for _, body := range []string{
		`{"x":` + strings.Repeat("[", 1<<20-5),
		`{"depth":` + strings.Repeat("9", 1<<20-20) + `.5}`,
		`{"depth":1e999999999,"size":"` + strings.Repeat("x", 1<<19) + `"}`,
	} {
		if r := c.Post(harness.AcquirePath, body).Want(t, 400); len(r.Body) > 2000 {
			t.Errorf("the refusal repeats the body: %v", r)
		}
	}
	wantDelivered(t, pool, 0)
	if grown := peakMemory(t, c) - before; grown > memoryCap() {
		t.Errorf("memory grew by %d MiB", grown)
	}
}
