package fault

import (
	"strings"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Label spells a code as metrics do.
func Label(code brokerapi.ErrorCode) string { return strings.ToLower(code.String()) }
