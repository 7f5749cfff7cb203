load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "observers",
    layers = [
        "engine",
        "tensor",
    ],
    users = [
        "inspect",
        "io",
        "nn",
        "ops",
        "sparse",
    ],
)
