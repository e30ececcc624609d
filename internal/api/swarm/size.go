package swarm

import "slices"

// Oversize is the size of every batch that is deeper than a large one.
const Oversize = "oversize"

// Sizes holds the sizes of a batch, from the smallest.
var Sizes = []string{"small", "medium", "large", Oversize}

// depths holds the depth of each size but the last. Each step doubles the cost.
var depths = []int{17, 20, 22}

const (
	minDepth = 17
	maxDepth = 255
)

// SizeOf returns the size of a batch of the given depth.
func SizeOf(depth int) string {
	i, _ := slices.BinarySearch(depths, depth)
	return Sizes[i]
}

// nominal returns the depth at which a batch is valued: that of its size.
func nominal(depth int) int {
	if i, _ := slices.BinarySearch(depths, depth); i < len(depths) {
		return depths[i]
	}
	return depth
}
