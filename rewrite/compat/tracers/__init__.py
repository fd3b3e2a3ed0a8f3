"""The private API of export, Dynamo, AOTAutograd and Inductor."""
