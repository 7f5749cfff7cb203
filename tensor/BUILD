load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "tensor",
    kernel_copts = ["-fopenmp"],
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
