package budget

import "go.uber.org/zap"

// WarnOrphan logs live counters that no limit in force claims.
func WarnOrphan(log *zap.Logger, id TableID, keys int) {
	log.Warn("live counters have no limit any more, so their use is not counted; they are kept in case the change is undone",
		zap.String("budget", id.Budget), zap.String("limit", id.Limit), zap.String("by", id.By), zap.Int("keys", keys))
}
