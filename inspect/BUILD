load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "inspect",
    layers = [
        "engine",
        "io",
        "nn",
        "ops",
        "sparse",
        "tensor",
    ],
    users = [],
)
