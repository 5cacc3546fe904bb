// Turns a user's file into a data URL. A photo is shrunk, since every turn sends it again.

import { element } from "./dom.js";

const LONGEST_SIDE = 2048;
const SMALL_BYTES = 2 ** 20;

export async function readImage(file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser reads. Try JPEG or PNG.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  image.close();
  const isDrawing = file.type === "image/png" && file.size <= SMALL_BYTES; // JPEG would blur its text
  return canvas.toDataURL(isDrawing ? "image/png" : "image/jpeg", 0.9);
}
