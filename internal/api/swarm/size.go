package swarm

import "slices"

// oversize is the size of every batch that is deeper than a large one.
const oversize = "oversize"

// sizes holds the sizes of a batch, from the smallest.
var sizes = []string{"small", "medium", "large", oversize}

// depths holds the depth of each size but the last. Each step doubles the cost.
var depths = []int{17, 20, 22}

const (
	minDepth = 17
	maxDepth = 255
)

// sizeOf returns the size of a batch of the given depth.
func sizeOf(depth int) string {
	i, _ := slices.BinarySearch(depths, depth)
	return sizes[i]
}

// nominal returns the depth at which a batch is valued: that of its size.
func nominal(depth int) int {
	if i, _ := slices.BinarySearch(depths, depth); i < len(depths) {
		return depths[i]
	}
	return depth
}
