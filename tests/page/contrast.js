// Returns the contrast of each piece of visible text with what is behind it, as [ratio, text].
(() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

  function luminance(...layers) {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  const backgrounds = (node) =>
    node ? [...backgrounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = (node) => [...node.childNodes].some((each) => each.data?.trim());

  return [...document.body.querySelectorAll("*")]
    .filter((node) => hasText(node) && node.checkVisibility())
    .map((node) => {
      const behind = luminance(...backgrounds(node));
      const text = luminance(...backgrounds(node), getComputedStyle(node).color);
      return [(Math.max(text, behind) + 0.05) / (Math.min(text, behind) + 0.05), node.textContent];
    });
})()
