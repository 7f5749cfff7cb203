load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "tensor",
    kernel_copts = [
        "-fopenmp",
        "-fwrapv",  # Whole numbers wrap round when they overflow, as they do on the GPU.
    ],
    users = [
        "inspect",
        "engine",
        "io",
        "nn",
        "observers",
        "ops",
        "sparse",
    ],
    deps = [
        "@lacuna_env//:highway",
        "@lacuna_env//:openmp",
    ],
)
