load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "sparse",
    cuda_deps = ["@lacuna_env//:cute"],
    layers = [
        "engine",
        "ops",
        "tensor",
    ],
    users = [
        "inspect",
        "io",
        "nn",
    ],
    deps = ["@lacuna_env//:highway"],
)
