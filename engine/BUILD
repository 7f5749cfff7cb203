load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "engine",
    layers = ["tensor"],
    users = [
        "inspect",
        "io",
        "nn",
        "observers",
        "ops",
        "sparse",
    ],
)
