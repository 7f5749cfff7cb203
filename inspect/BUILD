load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "inspect",
    layers = [
        "engine",
        "observers",
        "io",
        "nn",
        "ops",
        "sparse",
        "tensor",
    ],
    users = [],
    deps = ["@lacuna_env//:zlib"],
)
