package plugin

import (
	"github.com/containerd/log"
	"go.uber.org/zap/zapcore"
)

// logCore is a [zapcore.Core] that writes to containerd's log, at its level and in its format.
type logCore struct {
	entry *log.Entry
}

func level(l zapcore.Level) log.Level {
	switch l {
	case zapcore.DebugLevel:
		return log.DebugLevel
	case zapcore.InfoLevel:
		return log.InfoLevel
	case zapcore.WarnLevel:
		return log.WarnLevel
	default:
		return log.ErrorLevel
	}
}

func (c logCore) Enabled(l zapcore.Level) bool {
	return c.entry.Logger.IsLevelEnabled(level(l))
}

func (c logCore) With(fields []zapcore.Field) zapcore.Core {
	return logCore{c.with(fields)}
}

func (c logCore) with(fields []zapcore.Field) *log.Entry {
	encoder := zapcore.NewMapObjectEncoder()
	for _, f := range fields {
		f.AddTo(encoder)
	}
	return c.entry.WithFields(encoder.Fields)
}

func (c logCore) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(e.Level) {
		return checked.AddCore(e, c)
	}
	return checked
}

func (c logCore) Write(e zapcore.Entry, fields []zapcore.Field) error {
	c.with(fields).Log(level(e.Level), e.Message)
	return nil
}

func (logCore) Sync() error {
	return nil
}
