function drawChart(element) {
  if (!element.dataset.figure) return;
  const { data, layout } = JSON.parse(element.dataset.figure);
  delete element.dataset.figure;
  Plotly.newPlot(element, data, layout, { displayModeBar: false, responsive: true });
}
const charts = [...document.querySelectorAll(".chart")];
const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => drawChart(entry.target)),
  { rootMargin: "2000px" },
);
charts.forEach((element) => observer.observe(element));
addEventListener("beforeprint", () => charts.forEach(drawChart));
