"use strict";

// The page embeds the counts for every threshold. This script only looks them up and clones
// elements; it never reads or parses the text of a cell.

const NEAR_THRESHOLD_ROW_COUNT = 5; // on each side of the threshold

function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  element.className = className;
  element.append(...children);
  return element;
}

function formatCount(counts, thresholdIndex, [singular, plural]) {
  const acceptedCount = counts[thresholdIndex].toLocaleString("en");
  const totalCount = counts[0].toLocaleString("en");
  return `${acceptedCount} of ${totalCount} ${counts[0] === 1 ? singular : plural}`;
}

function createSingleRowCard(row) {
  const leftRecord = row.closest(".card").querySelector(".left .record").cloneNode(true);
  const rowList = createElement("ol", "", row.cloneNode(true));
  return createElement("section", "card", createElement("div", "left", leftRecord), rowList);
}

function initializeSlider(form) {
  const { labels, pairCounts, leftCounts, rightNoun, leftNoun } = JSON.parse(form.dataset.counts);
  const slider = document.getElementById("slider");
  const thresholdLabel = document.getElementById("threshold");
  const countsLabel = document.getElementById("counts");
  const overlay = document.getElementById("overlay");
  const marker = document.getElementById("marker");
  const nearThresholdView = document.getElementById("near-threshold");
  // In descending order of score.
  const entries = [...document.querySelectorAll("#cards .row")]
    .map((row) => ({
      row,
      thresholdIndex: Number(row.dataset.thresholdIndex),
      score: Number(row.querySelector("data").value),
    }))
    .sort((first, second) => second.score - first.score);

  function createCards(start, stop) {
    return entries.slice(start, stop).map(({ row }) => createSingleRowCard(row));
  }

  function showRowsNearThreshold(thresholdIndex) {
    const acceptedCount = entries.filter((entry) => entry.thresholdIndex >= thresholdIndex).length;
    nearThresholdView.replaceChildren(
      ...createCards(Math.max(0, acceptedCount - NEAR_THRESHOLD_ROW_COUNT), acceptedCount),
      createElement("p", "divider", `Below ${labels[thresholdIndex]}`),
      ...createCards(acceptedCount, acceptedCount + NEAR_THRESHOLD_ROW_COUNT),
    );
  }

  function updatePage() {
    const thresholdIndex = slider.valueAsNumber;
    const view = form.elements.view.value;
    const pairText = formatCount(pairCounts, thresholdIndex, rightNoun);
    const leftText = formatCount(leftCounts, thresholdIndex, leftNoun);
    thresholdLabel.textContent = labels[thresholdIndex];
    countsLabel.textContent = `keeps ${pairText}, in ${leftText}`;
    slider.setAttribute("aria-valuetext", `${labels[thresholdIndex]} ${countsLabel.textContent}`);
    overlay.setAttribute("width", thresholdIndex);
    marker.setAttribute("transform", `translate(${thresholdIndex})`);
    for (const entry of entries) {
      entry.row.classList.toggle("below", entry.thresholdIndex < thresholdIndex);
    }
    document.body.dataset.view = view;
    if (view === "near") showRowsNearThreshold(thresholdIndex);
    else nearThresholdView.replaceChildren();
  }

  form.addEventListener("input", updatePage);
  form.addEventListener("submit", (event) => event.preventDefault());
  updatePage();
}

document.querySelectorAll("form.controls").forEach(initializeSlider);
