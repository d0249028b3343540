package naming

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// These spellings are stored in users' targets, and must never change.
func TestSnakeCaseBreaksBetweenWords(t *testing.T) {
	for name, want := range map[string]string{
		"PaidOrders":       "paid_orders",
		"OrderID":          "order_id",
		"HTTPServer":       "http_server",
		"UserIDs":          "user_ids",
		"IDsSeen":          "ids_seen",
		"APIUsage":         "api_usage",
		"Line2Total":       "line2_total",
		"Paid_Orders":      "paid_orders",
		"Sales.OrderLines": "sales.order_lines",
		"order_id":         "order_id", "A": "a", "SKU": "sku",
	} {
		require.Equal(t, want, Spell(tideline.NamingSnakeCase, name))
		require.Equal(t, want, Spell(tideline.NamingSnakeCase, want))
	}
	require.Equal(t, "orderid", Spell(tideline.NamingLower, "OrderID"))
}
