package state

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"
)

// Standby is the directory with all that the standby needs to run when criguard
// cannot. The standby's systemd unit knows its files by name.
func (d Dir) Standby() string {
	return filepath.Join(string(d), "standby")
}

// StandbyRuntime is a link to the socket of the runtime that criguard last served.
func (d Dir) StandbyRuntime() string {
	return filepath.Join(d.Standby(), "runtime.sock")
}

// SaveProgram copies program for the standby, unless the copy is up to date. A
// hard link would not do: cp overwrites a file in place.
func (d Dir) SaveProgram(program string) error {
	from, err := os.Open(program)
	if err != nil {
		return err
	}
	defer from.Close()
	info, err := from.Stat()
	if err != nil {
		return err
	}
	path := filepath.Join(d.Standby(), "criguard")
	if saved, err := os.Stat(path); err == nil && saved.Size() == info.Size() && saved.ModTime().Equal(info.ModTime()) {
		return nil
	}
	return ReplaceFile(path, 0o700, func(to *os.File) error {
		_, err := io.Copy(to, from)
		return errors.Join(err, os.Chtimes(to.Name(), time.Time{}, info.ModTime()))
	})
}
