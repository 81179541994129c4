package render

import (
	"slices"
	"unicode/utf8"
)

const (
	terminalWidth = 120
	ellipsis      = "..."
)

// fit narrows the widest columns until the rows fit a terminal. It escapes each cell first, as that can widen it.
func fit(rows [][]string) [][]string {
	widths := make([]int, len(rows[0]))
	for _, cells := range rows {
		for i := range cells {
			cells[i] = plain(cells[i])
			widths[i] = min(max(widths[i], utf8.RuneCountInString(cells[i])), terminalWidth)
		}
	}
	total := columnGap * (len(widths) - 1)
	for _, width := range widths {
		total += width
	}
	for ; total > terminalWidth; total-- {
		widths[slices.Index(widths, slices.Max(widths))]--
	}
	for _, cells := range rows {
		for i := range cells {
			cells[i] = shorten(cells[i], widths[i])
		}
	}
	return rows
}

// shorten leaves out the middle, as the names of a workload's pods differ at their ends.
func shorten(cell string, width int) string {
	runes := []rune(cell)
	if len(runes) <= width {
		return cell
	}
	kept := width - len(ellipsis)
	head, tail := runes[:kept-kept/2], runes[len(runes)-kept/2:]
	return string(head) + ellipsis + string(tail)
}
