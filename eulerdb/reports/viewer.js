// <image-pair> zooms and pans two images together. A view is {x, y, scale}: the image pixel at the
// centre of a pane, and the CSS pixels for each image pixel.
const ZOOM_STEP = 2;
const MAX_SCALE = 32;
const KEY_PAN_PIXELS = 60;
const REGION_FILL = 0.5; // of the pane, after "Next change"
const MAX_REGION_SCALE = 4;

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// The adjugate, which equals the inverse as a homography.
function invertTransform(matrix) {
  const getEntry = (row, column) => matrix[row % 3][column % 3];
  return [0, 1, 2].map((row) =>
    [0, 1, 2].map(
      (column) =>
        getEntry(column + 1, row + 1) * getEntry(column + 2, row + 2) -
        getEntry(column + 1, row + 2) * getEntry(column + 2, row + 1),
    ),
  );
}

function transformView(matrix, { x, y, scale }) {
  const transformPoint = (x, y) => {
    const [u, v, w] = matrix.map((row) => row[0] * x + row[1] * y + row[2]);
    return [u / w, v / w];
  };
  const [[u, v], right, below] = [transformPoint(x, y), transformPoint(x + 1, y), transformPoint(x, y + 1)];
  const area = Math.abs((right[0] - u) * (below[1] - v) - (right[1] - v) * (below[0] - u));
  return { x: u, y: v, scale: scale / Math.sqrt(area) };
}

class ImagePair extends HTMLElement {
  connectedCallback() {
    this.panes = [...this.querySelectorAll(".viewport")].map((element) => ({
      element,
      svg: element.querySelector("svg"),
      width: Number(element.dataset.width),
      height: Number(element.dataset.height),
    }));
    const [first, second] = this.panes;
    const transform = JSON.parse(this.dataset.transform) ?? [
      [second.width / first.width, 0, 0],
      [0, second.height / first.height, 0],
      [0, 0, 1],
    ];
    Object.assign(first, { other: second, transform });
    Object.assign(second, { other: first, transform: invertTransform(transform) });
    this.regionIndex = -1;
    this.querySelector(".toolbar").hidden = false;
    this.addEventListener("click", (event) => this.runAction(event.target.dataset.action));
    for (const pane of this.panes) this.addPaneListeners(pane);
    this.resetViews();
    new ResizeObserver(() => (this.isFitted ? this.resetViews() : this.renderViews())).observe(this);
  }

  addPaneListeners(pane) {
    const { element } = pane;
    const getOffset = (event) => {
      const box = element.getBoundingClientRect();
      return [event.clientX - box.x - box.width / 2, event.clientY - box.y - box.height / 2];
    };
    element.addEventListener("wheel", (event) => {
      if (this.isFitted && event.deltaY >= 0) return; // scrolls the page
      event.preventDefault();
      this.zoomView(pane, 2 ** clamp(-event.deltaY / 240, -1, 1), ...getOffset(event));
    });
    element.addEventListener("dblclick", (event) => this.zoomView(pane, ZOOM_STEP, ...getOffset(event)));
    let lastEvent = null;
    element.addEventListener("pointerdown", (event) => {
      element.setPointerCapture(event.pointerId);
      lastEvent = event;
    });
    element.addEventListener("pointermove", (event) => {
      if (!element.hasPointerCapture(event.pointerId) || event.pointerId !== lastEvent.pointerId) return;
      this.panView(pane, lastEvent.clientX - event.clientX, lastEvent.clientY - event.clientY);
      lastEvent = event;
    });
    element.addEventListener("keydown", (event) => {
      const action = { "+": "in", "=": "in", "-": "out", 0: "fit" }[event.key];
      const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey || !(action || step)) return;
      event.preventDefault();
      if (action) this.runAction(action);
      else this.panView(pane, step[0] * KEY_PAN_PIXELS, step[1] * KEY_PAN_PIXELS);
    });
  }

  runAction(action) {
    if (action === "in") this.zoomView(this.activePane, ZOOM_STEP);
    if (action === "out") this.zoomView(this.activePane, 1 / ZOOM_STEP);
    if (action === "fit") this.resetViews();
    if (action === "actual") this.showActualSize();
    if (action === "next") this.showNextRegion();
    if (action === "outlines") this.classList.toggle("no-outlines");
  }

  computeFitScale({ element, width, height }) {
    return Math.min(element.clientWidth / width, element.clientHeight / height);
  }

  resetViews() {
    for (const pane of this.panes) {
      pane.view = { x: pane.width / 2, y: pane.height / 2, scale: this.computeFitScale(pane) };
    }
    // The centre of a crop lies in its original, but the reverse need not hold.
    const [first, second] = this.panes;
    const isFirstPartial = transformView(first.transform, first.view).scale >= second.view.scale;
    this.activePane = isFirstPartial ? first : second;
    this.isFitted = true;
    this.renderViews();
  }

  setView(pane, { x, y, scale }) {
    pane.view = { x: clamp(x, 0, pane.width), y: clamp(y, 0, pane.height), scale };
    pane.other.view = transformView(pane.transform, pane.view);
    this.activePane = pane;
    this.isFitted = false;
    this.renderViews();
  }

  // The point at (offsetX, offsetY) from the pane's centre stays fixed.
  zoomView(pane, factor, offsetX = 0, offsetY = 0) {
    const { x, y, scale } = pane.view;
    const fitScale = this.computeFitScale(pane);
    const newScale = Math.min(scale * factor, Math.max(MAX_SCALE, fitScale));
    if (factor < 1 && newScale <= fitScale) return this.resetViews();
    const shift = 1 / scale - 1 / newScale;
    this.setView(pane, { x: x + offsetX * shift, y: y + offsetY * shift, scale: newScale });
  }

  panView(pane, offsetX, offsetY) {
    const { x, y, scale } = pane.view;
    if (!this.isFitted) this.setView(pane, { x: x + offsetX / scale, y: y + offsetY / scale, scale });
  }

  // The image with the higher resolution gets the scale 1, so that neither loses a pixel.
  showActualSize() {
    const pane = this.activePane;
    const otherScale = transformView(pane.transform, { ...pane.view, scale: 1 }).scale;
    this.setView(pane, { ...pane.view, scale: Math.max(1, 1 / otherScale) });
  }

  showNextRegion() {
    const [first, second] = this.panes.map((pane) => [...pane.svg.querySelectorAll("rect")]);
    const [pane, regions] = first.length ? [this.panes[0], first] : [this.panes[1], second];
    this.regionIndex = (this.regionIndex + 1) % regions.length;
    const { x, y, width, height } = regions[this.regionIndex].getBBox();
    const scale = REGION_FILL * this.computeFitScale({ element: pane.element, width, height });
    this.setView(pane, {
      x: x + width / 2,
      y: y + height / 2,
      scale: Math.max(Math.min(scale, MAX_REGION_SCALE), this.computeFitScale(pane)),
    });
  }

  renderViews() {
    for (const { element, svg, view } of this.panes) {
      const [width, height] = [element.clientWidth / view.scale, element.clientHeight / view.scale];
      const box = [view.x - width / 2, view.y - height / 2, width, height];
      if (box.every(Number.isFinite)) svg.setAttribute("viewBox", box.join(" "));
      svg.classList.toggle("pixelated", view.scale >= 3);
    }
    this.classList.toggle("zoomed", !this.isFitted);
    const percentages = this.panes.map(({ view }) => `${Math.round(100 * view.scale)}%`);
    this.querySelector("output").textContent = percentages.join(" · ");
  }
}

customElements.define("image-pair", ImagePair);
