package main

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// printMachine prints what a reader needs to compare two runs.
func (b *bench) printMachine() error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	var system unix.Utsname
	memory, memoryErr := proc.Meminfo()
	load, loadErr := proc.LoadAvg()
	if err := errors.Join(memoryErr, loadErr, unix.Uname(&system)); err != nil {
		return err
	}
	model := runtime.GOARCH
	// Not every architecture names its processor.
	if cpus, _ := proc.CPUInfo(); len(cpus) > 0 && cpus[0].ModelName != "" {
		model = cpus[0].ModelName
	}
	cgroups := "v1 or hybrid"
	if unifiedCgroups() {
		cgroups = "v2"
	}
	printRows([][]string{
		{"Hardware", fmt.Sprintf("%d cores of %s, %.1f GiB", runtime.NumCPU(), model, float64(*memory.MemTotalBytes)/(1<<30))},
		{"Kernel", fmt.Sprintf("Linux %s, cgroup %s", unix.ByteSliceToString(system.Release[:]), cgroups)},
		{"Runtime", b.node.Version},
		{"Go", runtime.Version()},
		{"Run", fmt.Sprintf("%d pods, length %v, load average %.2f at the start", b.podCount, b.length, load.Load1)},
	})
	return nil
}
