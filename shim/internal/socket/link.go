package socket

import (
	"fmt"
	"os"
	"path/filepath"
)

// Link makes link a symbolic link to the socket at path. It replaces an
// earlier link, and nothing else.
func Link(path, link string) error {
	if target, err := os.Readlink(link); err == nil {
		if target == path {
			return nil
		}
		if err := os.Remove(link); err != nil {
			return fmt.Errorf("replace link: %w", err)
		}
	}
	if err := os.MkdirAll(filepath.Dir(link), dirMode); err != nil {
		return fmt.Errorf("create link: %w", err)
	}
	return os.Symlink(path, link)
}
