package kube

import (
	"context"

	"github.com/criguard/criguard/test/node"
)

// Summary is the part of kubelet's /stats/summary that the tests read.
type Summary struct {
	Node struct {
		Memory           memory `json:"memory"`
		SystemContainers []struct {
			Name   string `json:"name"`
			Memory memory `json:"memory"`
		} `json:"systemContainers"`
		FS      fileSystem `json:"fs"`
		Runtime struct {
			ImageFS fileSystem `json:"imageFs"`
		} `json:"runtime"`
		Rlimit struct {
			MaxPID    uint64 `json:"maxpid"`
			Processes uint64 `json:"curproc"`
		} `json:"rlimit"`
	} `json:"node"`
	Pods []PodStats `json:"pods"`
}

// PodStats is one pod of a Summary.
type PodStats struct {
	PodRef struct {
		Name string `json:"name"`
	} `json:"podRef"`
	Storage struct {
		UsedBytes uint64 `json:"usedBytes"`
	} `json:"ephemeral-storage"`
	Containers []struct {
		Rootfs struct {
			UsedBytes uint64 `json:"usedBytes"`
		} `json:"rootfs"`
		CPU struct {
			UsageCoreNanoSeconds uint64 `json:"usageCoreNanoSeconds"`
		} `json:"cpu"`
		Memory struct {
			WorkingSetBytes uint64 `json:"workingSetBytes"`
		} `json:"memory"`
	} `json:"containers"`
}

// Summary returns kubelet's /stats/summary.
func (c *Cluster) Summary(ctx context.Context) (*Summary, error) {
	return get[Summary](ctx, c, apiURL+"/api/v1/nodes/"+node.Name+"/proxy/stats/summary")
}

type memory struct {
	Available  uint64 `json:"availableBytes"`
	WorkingSet uint64 `json:"workingSetBytes"`
}

type fileSystem struct {
	Available  uint64 `json:"availableBytes"`
	Capacity   uint64 `json:"capacityBytes"`
	InodesFree uint64 `json:"inodesFree"`
	Inodes     uint64 `json:"inodes"`
}

// Signal is an eviction signal as kubelet sees it.
type Signal struct {
	Available, Capacity uint64
}

// Signals returns those that the summary has, by name.
func (s *Summary) Signals() map[string]Signal {
	n, signals := s.Node, map[string]Signal{}
	add := func(name string, available, capacity uint64) {
		if capacity > 0 {
			signals[name] = Signal{available, capacity}
		}
	}
	add("memory.available", n.Memory.Available, n.Memory.Available+n.Memory.WorkingSet)
	for _, c := range n.SystemContainers {
		if c.Name == "pods" {
			add("allocatableMemory.available", c.Memory.Available, c.Memory.Available+c.Memory.WorkingSet)
		}
	}
	for name, fs := range map[string]fileSystem{"nodefs": n.FS, "imagefs": n.Runtime.ImageFS} {
		add(name+".available", fs.Available, fs.Capacity)
		add(name+".inodesFree", fs.InodesFree, fs.Inodes)
	}
	add("pid.available", n.Rlimit.MaxPID-n.Rlimit.Processes, n.Rlimit.MaxPID)
	return signals
}
