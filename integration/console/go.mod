module github.com/quire-mq/quire/integration/console

go 1.26.8

replace github.com/quire-mq/quire => ../..

require (
	github.com/chromedp/cdproto v0.160.1
	github.com/chromedp/chromedp v0.24.0
	github.com/quire-mq/quire v0.0.0
)

require (
	github.com/apache/thrift v0.25.0 // indirect
	github.com/go-json-experiment/json v0.0.0-20260213210345-44df1a37e875 // indirect
	github.com/golang/snappy v1.0.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
)
