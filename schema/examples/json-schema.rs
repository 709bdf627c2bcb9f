//! Prints the manifest's JSON Schema, which is published as `manifest.schema.json`.

fn main() {
    print!("{}", leasefs_schema::Manifest::json_schema());
}
