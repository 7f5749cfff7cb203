load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "io",
    layers = [
        "engine",
        "ops",
        "sparse",
        "tensor",
    ],
    users = [],
    deps = [
        "@lacuna_env//:json",
        "@lacuna_env//:zip",
    ],
)
