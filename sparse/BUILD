load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "sparse",
    cuda_deps = ["@lacuna_env//:cute"],
    kernel_copts = ["-fopenmp-simd"],
    layers = [
        "engine",
        "observers",
        "ops",
        "tensor",
    ],
    rooms = {
        "pattern": [
            "block_pattern.h",
            "grid_patterns.h",
            "layouts.h",
            "pattern.h",
            "patterns.h",
            "selection.h",
            "structure.h",
        ],
        "plan": [],
        "products": [
            "conversions.h",
            "elementwise.h",
            "products.h",
            "softmax.h",
            "tensors.h",
        ],
        "attention": [
            "attention.h",
            "evoformer.h",
            "top_blocks.h",
        ],
        "quadtree": ["quadtree.h"],
    },
    users = [
        "inspect",
        "io",
        "nn",
    ],
    deps = ["@lacuna_env//:highway"],
)
