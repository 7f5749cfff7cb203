load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "ops",
    # Whole numbers wrap round when they overflow, as they do on the GPU.
    kernel_copts = ["-fwrapv"],
    layers = [
        "engine",
        "tensor",
    ],
    users = [
        "inspect",
        "io",
        "nn",
        "sparse",
    ],
    deps = [
        "@lacuna_env//:highway",
        "@lacuna_env//:openblas",
    ],
)
