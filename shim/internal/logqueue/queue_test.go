package logqueue

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// output takes a line for each value that is sent on reading, and any number once that is closed.
type output struct {
	reading chan struct{}
	text    strings.Builder
}

func (o *output) Write(line []byte) (int, error) {
	<-o.reading
	return o.text.Write(line)
}

func newLog() (*zap.Logger, *Queue, *output) {
	out := &output{reading: make(chan struct{})}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"})
	log, queue := Wrap(zap.New(zapcore.NewCore(encoder, zapcore.AddSync(out), zapcore.InfoLevel)))
	return log, queue, out
}

func TestLineIsWrittenWhenTheCallReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, _, out := newLog()
		close(out.reading)
		log.Debug("hidden")
		log.With(zap.Int("a", 1)).Info("shown", zap.Int("b", 2))
		if got := out.text.String(); got != "shown\t{\"a\": 1, \"b\": 2}\n" {
			t.Errorf("got %q", got)
		}
	})
}

func TestUnreadLogDropsAndCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, queue, out := newLog()
		// One more line is with the output.
		const kept, dropped = capacity + 1, 50
		var want strings.Builder
		start := time.Now()
		for i := range kept + dropped {
			if log.Info(fmt.Sprint(i)); i < kept {
				fmt.Fprintln(&want, i)
			}
		}
		queue.Flush()
		if waited := time.Since(start); waited != writeTimeout+syncTimeout || queue.Dropped() != dropped {
			t.Errorf("waited %s, and dropped %d", waited, queue.Dropped())
		}

		close(out.reading)
		queue.Flush()
		log.Info("again")
		want.WriteString("log lines were dropped, as nothing was reading them\t{\"lines\": 50}\nagain\n")
		if got := out.text.String(); got != want.String() {
			t.Errorf("the log ends in %q", got[max(0, len(got)-200):])
		}
	})
}

func TestSlowReaderDelaysOneCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, queue, out := newLog()
		const lines = 5
		go func() {
			for range lines {
				time.Sleep(2 * writeTimeout)
				out.reading <- struct{}{}
			}
		}()
		start := time.Now()
		for range lines {
			log.Info("line")
		}
		waited := time.Since(start)
		if queue.Flush(); waited != writeTimeout || out.text.String() != strings.Repeat("line\n", lines) {
			t.Errorf("waited %s, and wrote %q", waited, out.text.String())
		}
	})
}
