"""``Config(debug=True)``: checking results, and finding where a NaN or infinity in them began."""
