// Reads a chart's values out under it: for the mark nearest to the pointer or a touch, or by the arrow keys.
for (const chart of document.querySelectorAll("svg.chart[data-marks]")) {
  const marks = JSON.parse(chart.dataset.marks), output = chart.parentNode.querySelector(".readout");
  const cursor = chart.appendChild(svg("path", { class: "cursor" }));
  let at = -1;
  const show = (index) => {
    at = Math.max(0, Math.min(marks.length - 1, index));
    cursor.setAttribute("d", `M${marks[at][0]} 10V152`);
    output.textContent = marks[at][1];
  };
  const point = (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    show(marks.reduce((best, mark, index) => (Math.abs(mark[0] - x) < Math.abs(marks[best][0] - x) ? index : best), 0));
  };
  if (!marks.length) continue;
  chart.addEventListener("pointerdown", point);
  chart.addEventListener("pointermove", point);
  chart.addEventListener("focus", () => at < 0 && show(marks.length - 1));
  chart.addEventListener("keydown", (event) => {
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, PageDown: at - 20, PageUp: at + 20, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    show(to);
  });
}
