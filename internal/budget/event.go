package budget

// EventName is a kind of Event.
type EventName string

// The events.
const (
	EventNearlySpent EventName = "nearly_spent"
	EventRefusing    EventName = "refusing"
	EventRecovered   EventName = "recovered"
	EventOutside     EventName = "outside"
	EventWalletLow   EventName = "wallet_low"
	EventUncertain   EventName = "uncertain"
	EventStoreDown   EventName = "store_down"
	EventLedgerNew   EventName = "ledger_new"
	// EventTrial is sent only when the operator asks for it.
	EventTrial EventName = "trial"
)

// Event is something that the operator should be told.
type Event struct {
	Name               EventName
	Budget, Limit, Key string
	// Text says what happened and what to do about it.
	Text string
	// Cause tells apart events that agree in name, budget, limit and key. Each is told once.
	Cause string
}
