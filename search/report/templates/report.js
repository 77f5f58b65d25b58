// One chart at a time, with a pause between them, so that the page can be read while they draw.
(async () => {
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
    await Plotly.newPlot(chart, data, layout, { displayModeBar: false, responsive: true });
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.classList.add("drawn");
})();
