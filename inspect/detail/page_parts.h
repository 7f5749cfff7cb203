#pragma once

// The fixed parts of a tape's page. No text of the user's ever goes into the script.

namespace lacuna::detail {

inline constexpr const char* kPageStart = R"html(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>A Lacuna tape</title><link rel="icon" href="data:,"><style>
body { margin: 0; height: 100vh; display: flex; flex-direction: column; font: 15px/1.45 system-ui, sans-serif;
       color: #1c2330; background: #fff; }
header { display: flex; flex-wrap: wrap; gap: 10px; align-items: center; padding: 10px 16px;
         border-bottom: 1px solid #d8dce6; }
h1 { font-size: 17px; margin: 0 10px 0 0; }
h2 { font-size: 17px; margin: 14px 0 2px; overflow-wrap: anywhere; }
h3 { font-size: 13px; margin: 16px 0 4px; color: #66708a; text-transform: uppercase; }
button { font: inherit; padding: 3px 12px; }
input { flex: 1; max-width: 420px; }
main { flex: 1; min-height: 0; display: flex; }
#graph { flex: 0 1 auto; max-width: 62%; overflow: auto; padding: 8px; border-right: 1px solid #d8dce6; }
aside { flex: 1; overflow: auto; padding: 0 18px 18px; }
aside svg { max-width: 100%; height: auto; }
p { margin: 6px 0; color: #4a5368; }
.notice { margin: 0; padding: 6px 16px; background: #fff6dc; color: inherit; }
table { border-collapse: collapse; margin-bottom: 10px; font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace; }
caption { text-align: left; font-weight: bold; overflow-wrap: anywhere; }
th { text-align: left; font-weight: normal; color: #66708a; width: 120px; min-width: 120px; vertical-align: top; }
#graph g[id] { cursor: pointer; }
.output rect { fill: #ffe9b8; }
.input rect { fill: #e3edff; }
.norm { fill: #b3261e; }
@media (max-width: 800px) { main { flex-direction: column; } #graph { max-width: none; max-height: 50%; } }
</style></head><body>
<header><h1>The backward pass</h1><button id="back">Back</button><button id="next">Next</button>
<input id="step" type="range" min="0" value="0" aria-label="Step"><output id="count"></output></header>
)html";

inline constexpr const char* kPageEnd = R"html(<script>
const byId = (id) => document.getElementById(id);
const steps = [...document.querySelectorAll("section")], slider = byId("step");
const rowsOf = (step, kind) => (step.dataset[kind] || "").split(" ").filter(Boolean).map((n) => byId("t" + n));
function show(wanted) {
  const at = Math.max(0, Math.min(steps.length - 1, wanted));
  slider.value = at;
  byId("count").textContent = `step ${at} of ${steps.length - 1}`;
  byId("back").disabled = at === 0;
  byId("next").disabled = at === steps.length - 1;
  for (const row of document.querySelectorAll("#graph g[id]")) {
    row.removeAttribute("class");
    row.querySelector(".norm").textContent = "";
  }
  steps.forEach((step, i) => {
    step.hidden = i !== at;
    if (i > at) return;
    for (const table of step.querySelectorAll("[data-norm]")) {
      byId("t" + table.dataset.tensor).querySelector(".norm").textContent = table.dataset.norm;
    }
  });
  for (const kind of ["input", "output"]) rowsOf(steps[at], kind).forEach((row) => row.classList.add(kind));
  rowsOf(steps[at], "output")[0]?.scrollIntoView({block: "nearest"});
}
slider.max = steps.length - 1;
slider.oninput = () => show(+slider.value);
byId("back").onclick = () => show(+slider.value - 1);
byId("next").onclick = () => show(+slider.value + 1);
document.onkeydown = (event) => {
  const by = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (by && event.target !== slider) show(+slider.value + by);
};
// A click on a result goes to its op, and one on a leaf to the last step that adds to its gradient.
for (const kind of ["input", "output"]) {
  steps.forEach((step, i) => rowsOf(step, kind).forEach((row) => (row.onclick = () => show(i))));
}
show(0);
</script></body></html>
)html";

}  // namespace lacuna::detail
