package console

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestSigningInShowsWhatTheTokenAllows(t *testing.T) {
	c := start(t, quire.NewAllInOne(t).Secure())
	for _, topic := range []string{"shop.orders", "shop.audit", "bank.loans"} {
		c.create(topic, 1)
		c.send(topic, 0, numbered(0, 1)...)
	}
	shop, err := c.client.CreateToken(t.Context(), "shop", client.TokenSettings{Produce: []string{"shop.*"}, Consume: []string{"shop.orders"}})
	testkit.Check(t, err)

	tab := openTab(t, c.console()+"#/topics/bank.loans", "status of 401", "status of 403")
	tab.see("Sign in")
	tab.submit("[type=password]", "quire_wrong")
	tab.see("not one of this cluster's")
	tab.screenshot("sign-in")
	tab.submit("[type=password]", c.Secrets.Token)
	tab.see("bank.loans", "Retention", "Healthy")
	tab.reload()
	tab.see("bank.loans", "Retention")
	if kept := evaluate[string](tab, `location.href + document.cookie + JSON.stringify(localStorage)`); strings.Contains(kept, c.Secrets.Token) {
		t.Errorf("the token is in %s", kept)
	}
	tab.click("Sign out")
	tab.see("Sign in")
	tab.until(`sessionStorage.length === 0`)

	tab.submit("[type=password]", " "+shop+" ")
	tab.see("Your token does not allow this")
	tab.click("Overview")
	tab.see("Your token covers only some names", "shop.orders", "shop.audit")
	tab.seeNo("bank.loans")
	tab.screenshot("narrow-token")
	tab.visit("#/topics/shop.audit/partitions/0/messages", "Your token does not allow this")
	tab.visit("#/topics/shop.orders/partitions/0/messages?tail=on", "message 0.")

	testkit.Check(t, c.client.RevokeToken(t.Context(), "shop"))
	tab.see("Sign in", "has been revoked")
	tab.seeNo("message 0.")
	tab.until(`sessionStorage.length === 0`)
	tab.wantInNoAddress(shop, c.Secrets.Token)
}
