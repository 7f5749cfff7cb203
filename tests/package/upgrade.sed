# The steps of CHANGELOG.md that the last release's manual needs.
s/Pattern layout = layouts::/BlockLayout layout = layouts::/
s/Tensor best = top_blocks/Selection best = top_blocks/
s/Tensor chosen = indexer(x), \(by_dsa = .*\)Selection::blocks(chosen)/Selection chosen = indexer(x); Tensor \1chosen/
s/trains_all/trains_exactly/g
s/TrainsAll/TrainsExactly/g
s/GradcheckResult/CheckResult/g
s/gradcheck(cube, std::tuple(angle))/gradcheck(cube, std::tuple(tensor(2.0)))/
