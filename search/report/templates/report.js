// Draw one chart at a time, with a pause after each, so that the page can be read meanwhile.
(async () => {
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
    await Plotly.newPlot(chart, data, layout, {
      responsive: true,
      displaylogo: false,
      modeBarButtons: [["toImage"]],
      toImageButtonOptions: { format: "svg", filename: chart.getAttribute("aria-label") },
    });
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.classList.add("drawn");
})();
