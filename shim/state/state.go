// Package state names what is in criguard's state folder. It is not part of
// the public API.
package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// DefaultDir is the state folder unless told otherwise.
const DefaultDir Dir = "/var/lib/criguard"

// Dir is the path of a state folder.
type Dir string

// Create makes the folder, for its owner only, unless it exists.
func (d Dir) Create() error {
	return os.MkdirAll(string(d), 0o700)
}

// AdminSocket is the path of the admin API's socket.
func (d Dir) AdminSocket() string {
	return filepath.Join(string(d), "admin.sock")
}

// The bypass is on while this file exists. It has no content, so it cannot be
// damaged, and needs no block of a full disk.
func (d Dir) bypassFile() string {
	return filepath.Join(string(d), "bypass")
}

// Bypassed reports whether the bypass was left on.
func (d Dir) Bypassed() (bool, error) {
	_, err := os.Lstat(d.bypassFile())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return false, nil
	}
	return err == nil, err
}

// SaveBypass makes the switch last, through a loss of power too.
func (d Dir) SaveBypass(on bool) error {
	if err := d.saveBypass(on); err != nil {
		return fmt.Errorf("save the bypass switch: %w", err)
	}
	return nil
}

func (d Dir) saveBypass(on bool) error {
	folder, err := os.Open(string(d))
	if err != nil {
		return err
	}
	defer folder.Close()
	if on {
		err = os.WriteFile(d.bypassFile(), nil, 0o600)
	} else if err = os.Remove(d.bypassFile()); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return errors.Join(err, folder.Sync())
}
