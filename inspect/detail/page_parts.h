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
h3 { font-size: 15px; margin: 12px 0 4px; }
button { font: inherit; padding: 3px 12px; }
input { flex: 1; max-width: 420px; }
main { flex: 1; min-height: 0; display: flex; }
#graph { flex: 3; min-width: 0; display: flex; overflow: auto; padding: 8px; }
#graph svg { flex: none; margin: auto; }
aside { flex: 2; overflow: auto; padding: 0 18px 18px; border-left: 1px solid #d8dce6; }
aside svg { max-width: 100%; height: auto; }
main.wide { flex-direction: column; }
main.wide #graph { min-height: 0; }
main.wide #graph svg { width: 100%; height: 100%; }
main.wide aside { border-left: none; border-top: 1px solid #d8dce6; }
p { margin: 6px 0; color: #4a5368; }
.notice { margin: 0; padding: 6px 16px; background: #fff6dc; color: inherit; }
.sums { display: flex; flex-wrap: wrap; gap: 0 48px; }
.sum { display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: center; font-size: 20px; }
figure { margin: 0; text-align: center; }
figcaption { font-size: 13px; color: #66708a; }
pre { margin: 0; font: 17px/1.35 ui-monospace, Menlo, Consolas, monospace; white-space: pre-wrap; }
[data-step] { cursor: pointer; }
.now > rect { stroke: #b3261e; stroke-width: 3; }
.now { font-weight: bold; }
</style></head><body>
<header><h1>The backward pass</h1><button id="back">Back</button><button id="next">Next</button>
<input id="step" type="range" min="0" value="0" aria-label="Step"><output id="count"></output></header>
)html";

inline constexpr const char* kPageEnd = R"html(<script>
const byId = (id) => document.getElementById(id);
const steps = [...document.querySelectorAll("section")], slider = byId("step");
const marked = (name) => document.querySelectorAll(`#graph [data-${name}]`);
function show(wanted) {
  const at = Math.max(0, Math.min(steps.length - 1, wanted));
  slider.value = at;
  byId("count").textContent = `step ${at} of ${steps.length - 1}`;
  byId("back").disabled = at === 0;
  byId("next").disabled = at === steps.length - 1;
  steps.forEach((step, i) => (step.hidden = i !== at));
  for (const part of marked("from")) {
    part.style.display = +part.dataset.from <= at && !(+part.dataset.until <= at) ? "" : "none";
  }
  for (const box of marked("step")) box.classList.toggle("now", +box.dataset.step === at);
  document.querySelector(`#graph [data-step="${at || 1}"]`)?.scrollIntoView({block: "center", inline: "center"});
}
slider.max = steps.length - 1;
slider.oninput = () => show(+slider.value);
byId("back").onclick = () => show(+slider.value - 1);
byId("next").onclick = () => show(+slider.value + 1);
document.onkeydown = (event) => {
  const by = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (by && event.target !== slider) show(+slider.value + by);
};
for (const box of marked("step")) box.onclick = () => show(+box.dataset.step);
// A short graph that runs from left to right fills the width, above the explanation.
const {width, height} = document.querySelector("#graph svg").viewBox.baseVal;
document.querySelector("main").classList.toggle("wide", width > 1.5 * height && width < 1400);
show(+location.hash.slice(1) || 0);
</script></body></html>
)html";

}  // namespace lacuna::detail
