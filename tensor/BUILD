load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "tensor",
    # Without the second, position-independent code inlines no function that another file can call.
    copts = [
        "-fopenmp",
        "-fno-semantic-interposition",
    ],
    users = [
        "inspect",
        "engine",
        "io",
        "nn",
        "ops",
        "sparse",
    ],
    deps = [
        "@lacuna_env//:highway",
        "@lacuna_env//:openmp",
    ],
)
