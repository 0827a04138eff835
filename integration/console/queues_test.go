package console

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestAQueueShowsWhatBlocksItsKeysAsText(t *testing.T) {
	const (
		key    = `<img src="/planted" onerror="document.title='ran'">`
		reason = `</code><script>document.title='ran'</script>`
	)
	// The description cuts this one within a character.
	long := strings.Repeat("€", 50)
	c := start(t, quire.NewCluster(t, 1, 1, 1))
	tab := openTab(t, c.console(), "status of 404")
	tab.click("Queues")
	tab.see("No queues to show", "quire queue create")
	tab.visit("#/queues/missing", "Not found", `Queue "missing" does not exist`)

	c.create("orders", 1)
	var messages []client.Message
	for _, k := range []string{"poison", key + "\u202e", long, key + "\u202e", key + "\u202e", long} {
		messages = append(messages, client.Message{Key: []byte(k), Value: []byte("an order")})
	}
	c.send("orders", 0, messages...)
	for name, ordered := range map[string]bool{"emails": true, "idle": false} {
		_, err := c.client.CreateQueue(t.Context(), name, client.QueueSettings{Topic: "orders", Ordered: ordered})
		testkit.Check(t, err)
	}
	c.background(func(ctx context.Context) error {
		return c.client.Work(ctx, "emails", client.WorkerConfig{Name: "mailer-1", Concurrency: 3}, func(ctx context.Context, job client.Job) error {
			switch string(job.Key) {
			case "poison":
				return client.Reject(errors.New("no such customer"))
			case long:
				<-ctx.Done()
				return ctx.Err()
			}
			return client.RetryAfter(time.Hour, errors.New(reason+"\n"))
		})
	})

	tab.click("Queues")
	tab.seeRow("idle", "Nothing leased", "orders", "6")
	tab.seeRow("emails", "2 keys blocked", "Dead letters")
	tab.screenshot("queues")
	tab.submit("[name=filter]", "mail")
	tab.seeNo("idle")
	tab.click("emails")
	tab.see("Ready\n0", "Leased\n1", "Waiting\n4", "Dead\n1", "Skipped offsets\n0")
	tab.seeRow(key+`\u202e`, "0:1", "Retry in", "1 of 10", reason+`\n`, "2")
	tab.seeRow(strings.Repeat("€", 40)+"…", "0:2", "Leased", "mailer-1", "0 of 10")
	if evaluate[bool](tab, `document.querySelector('main img, main script') !== null || document.title === 'ran'`) {
		t.Error("a key or a reason was taken for markup")
	}
	tab.screenshot("queue")
	tab.click("0:2")
	tab.see("an order")
	tab.seeNo("poison")

	tab.visit("#/queues/emails")
	tab.click("Jobs")
	tab.seeRow(key+`\u202e`, "0:1", "Retry in", reason+`\n`)
	tab.seeRow("poison", "0:0", "Dead", "no such customer")
	tab.screenshot("jobs")
	tab.submit("[name=key]", "poison")
	tab.seeNo("Retry in")
	tab.visit("#/queues/emails/jobs?state=leased", "mailer-1")
	tab.seeNo("poison")

	tab.visit("#/queues/emails")
	tab.click("emails.dead")
	tab.click("Browse messages")
	tab.see("poison")

	tab.visit("#/queues/emails")
	c.Metastore[0].Kill()
	tab.see("This queue is in trouble", "while the metastore is out of reach")
	tab.screenshot("queue-paused")
	tab.do(chromedp.EmulateViewport(390, 720))
	tab.until(`document.documentElement.scrollWidth <= 390`)
	// The worker has a job to hand back as the test ends.
	c.Metastore[0].Start()
	tab.seeNo("This queue is in trouble")
}
