load("//tools:rules.bzl", "COPTS")

LESSONS = [source.removesuffix(".cc") for source in glob(["*.cc"])]

[
    cc_binary(
        name = lesson,
        srcs = [lesson + ".cc"],
        copts = COPTS + ["-O0"],
        deps = ["//:lacuna"],
    )
    for lesson in LESSONS
]

filegroup(
    name = "lessons",
    srcs = LESSONS + glob([
        "*.cc",
        "*.md",
        "*.svg",
    ]),
    visibility = ["//tests:__pkg__"],
)
