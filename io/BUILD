load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "io",
    layers = [
        "engine",
        "observers",
        "nn",
        "ops",
        "sparse",
        "tensor",
    ],
    users = ["inspect"],
    deps = [
        "@lacuna_env//:dlpack",
        "@lacuna_env//:json",
        "@lacuna_env//:zlib",
    ],
)
